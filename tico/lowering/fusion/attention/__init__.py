"""Fusions in and around attention: its heads, masks and rotary embedding."""
