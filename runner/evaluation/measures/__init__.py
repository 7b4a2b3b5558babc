"""Turns a model's answers into numbers and flags."""
