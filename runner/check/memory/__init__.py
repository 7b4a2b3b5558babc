"""Peak memory per process, estimated from the model's config alone.

The sizes come from building the model without weights and without its towers, which images.py counts if they are
loaded. Each layer counts by its kind (layers.py), and a hybrid model's mixers by the paths of the sampled packs
(paths.py). Activations include FlexAttention's padding to a power of two. Sampling holds the keys, values and logits
of one group, or on the TRL engine of all groups, and takes turns with the activations.

The tests hold each kind of layer's activations, at a preset's width, to between 0.9 and 1.3 of what a step keeps.
"""
