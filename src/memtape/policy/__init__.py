"""Encoders, action heads, and the actor-critic that joins them to a memory."""
