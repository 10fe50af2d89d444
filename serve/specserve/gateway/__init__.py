"""The OpenAI API, over the async client."""
