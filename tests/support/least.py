"""The least FLOPs that a step's result needs on a Llama, as docs/methods.md states them. It uses none of our code.

A token is named by the sequence that ends in it, so a set of them counts a shared prefix once.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Arithmetic:
    config: object  # transformers'
    rank: int  # of LoRA on every projection; 0 for full tuning
    scalar_head: bool = False

    def trained(self, sequences):
        """The forward and backward pass over (prompt, completion) pairs."""
        base, adapters, attention, lowest = self._parts(sequences)
        if not self.rank:
            return 3 * (base + attention)
        return 2 * base - lowest + 3 * (adapters + attention)

    def scored(self, sequences):
        """The policy's forward pass."""
        base, adapters, attention, _ = self._parts(sequences)
        return base + adapters + attention

    def reference(self, sequences):
        base, _, attention, _ = self._parts(sequences)
        return base + attention

    def _parts(self, sequences):
        """A forward pass's FLOPs in the base's products, the adapters, attention, and the first layer's q, k and v."""
        read, tokens = set(), set()
        for prompt, completion in sequences:
            ids = (*prompt, *completion)
            lengths = [len(ids)] if self.scalar_head else range(len(prompt), len(ids))
            read |= {ids[:length] for length in lengths}
            tokens |= {ids[:length] for length in range(1, max(lengths, default=0) + 1)}

        config = self.config
        hidden, inner = config.hidden_size, config.intermediate_size
        query, key = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        # The last layer needs keys and values everywhere, and the rest only where it is read.
        everywhere = config.num_hidden_layers * len(tokens)
        partly = everywhere - len(tokens) + len(read)
        products = [(hidden, key, everywhere)] * 2 + [(hidden, query, partly)] * 2 + [(hidden, inner, partly)] * 3
        head = hidden * (1 if self.scalar_head else config.vocab_size) * len(read)
        base = 2 * (head + sum(inputs * outputs * count for inputs, outputs, count in products))
        adapters = 2 * sum(self.rank * (inputs + outputs) * count for inputs, outputs, count in products)
        seen_keys = (config.num_hidden_layers - 1) * sum(map(len, tokens)) + sum(map(len, read))
        return base, adapters, 4 * query * seen_keys, 2 * hidden * (query + 2 * key) * len(tokens)
