"""Turns rendered text into token ids, and its trained spans into a loss mask."""
