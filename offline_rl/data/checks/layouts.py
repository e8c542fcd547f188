"""Checks of how rows make steps and episodes."""
