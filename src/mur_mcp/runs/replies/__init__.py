"""Typed replies, and their text."""
