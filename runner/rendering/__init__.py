"""Turns chats into token ids with their loss masks, and reads what a model wrote."""
