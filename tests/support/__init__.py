"""Environments, memories and references that several tests share."""
