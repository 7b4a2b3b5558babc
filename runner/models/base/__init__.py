"""Describes and loads the model that training starts from."""
