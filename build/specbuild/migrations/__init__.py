"""Brings what earlier releases stored into the form that this one runs. The originals are only ever read."""
