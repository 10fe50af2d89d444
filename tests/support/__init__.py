"""Stand-ins and helpers for the tests."""
