"""The generator that decodes with the model itself, holding each prompt once."""
