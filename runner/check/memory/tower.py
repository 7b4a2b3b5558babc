"""The sizes of a vision tower, and what one image costs in it: arithmetic, working memory and kept activations.

A tower cuts an image into patches, passes them through a stack of equal layers, and projects groups of them to tokens.
The tests hold these figures to counted FLOPs and to the tensors that autograd saves.

On tiny models of six families, the FLOPs must be within 10%, and fp32 activations within a ratio of 0.85 to 1.3.
"""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn

from runner.core.images import TokenizedImage
from runner.models.base.architecture import empty_model, vision_names
from runner.models.base.layers import is_inside
from runner.models.vision.features import feature_method
from runner.rendering.images import ImageProcessor

COLOURS = 3
USUAL_PATCH_EDGE = 16


@dataclass(frozen=True)
class ImageSize:
    """One image as a tower meets it. A mean over images need not have whole numbers."""

    tokens: float  # in a row, with the control tokens around them
    features: float  # the tokens that the projector writes
    patches: float
    span: float  # the patches that each attends to: those of its tile, or of the whole image
    pixels: float  # after the processor's resizing and padding

    def towards(self, other: "ImageSize", tokens: float) -> "ImageSize":
        """Return the size of an image of so many tokens, which lies between this one and `other`."""
        if other.tokens == self.tokens:
            return self
        share = (tokens - self.tokens) / (other.tokens - self.tokens)
        mixed = {name: value + share * (getattr(other, name) - value) for name, value in vars(self).items()}
        return ImageSize(**mixed)


@dataclass(frozen=True)
class TowerShape:
    """The sizes of a vision tower with its projector."""

    parameters: int
    has_features: bool  # transformers computes an image's features apart from its text
    feature_values: int  # of one token, with those that Qwen3-VL adds to later layers
    patch_edge: int
    image_token: int | None

    # The weights that each patch, and each token, is multiplied by.
    patch_weights: int
    token_weights: int

    layers: int
    hidden: int
    # The values that a patch leaves in one layer: in all, and as the inputs of its linear layers.
    layer_values: int
    input_values: int
    widest: int  # the most values that a patch has at once in a pass without gradients

    def image_size(self, image: TokenizedImage, processor: ImageProcessor) -> ImageSize:
        """Return an image's size in the tower, from the shape of the pixels that the processor makes of it."""
        pixels = processor.model_inputs(image)["pixel_values"]
        grid = processor.grid(image)
        if grid is not None:
            patches = span = math.prod(grid)
        elif pixels.ndim > 3 and pixels.shape[-3] == COLOURS:  # tiles, which the tower cuts into patches
            span = (pixels.shape[-2] // self.patch_edge) * (pixels.shape[-1] // self.patch_edge)
            patches = math.prod(pixels.shape[:-3]) * span
        else:  # the processor has cut them
            span = pixels.shape[-2]
            patches = math.prod(pixels.shape[:-1])
        features = image.ids.count(self.image_token) or len(image.ids)
        return ImageSize(len(image.ids), features, patches, span, patches * self.patch_edge**2)

    def product_flops(self, size: ImageSize) -> float:
        """Return the FLOPs of the products with weights in a forward pass over one image."""
        return 2 * (size.patches * self.patch_weights + size.features * self.token_weights)

    def attention_flops(self, size: ImageSize) -> float:
        """Return the FLOPs of attention in a forward pass over one image."""
        return 4 * size.patches * size.span * self.hidden * self.layers

    def forward_flops(self, size: ImageSize) -> float:
        """Return the FLOPs of a forward pass over one image."""
        return self.product_flops(size) + self.attention_flops(size)


def measure_tower(settings: Any, trust_remote_code: bool) -> TowerShape | None:
    """Build the model of transformers' config without weights, and return its tower's sizes. None if it has none."""
    model = empty_model(settings, own_code=trust_remote_code, vision=True)
    parts = vision_names(model)
    vision = getattr(settings, "vision_config", None)
    if vision is None or not parts:
        return None
    modules = {name: module for name, module in model.named_modules() if is_inside(name, parts)}
    weights = {name: weight for name, weight in model.named_parameters() if is_inside(name, parts)}

    # The layers are the longest list of modules. Gemma 4's 12B model has a projector and no layers.
    lists = {name: module for name, module in modules.items() if isinstance(module, nn.ModuleList)}
    stack = max(lists, key=lambda name: len(lists[name]), default=None)
    layers = [] if stack is None else list(lists[stack])

    patch_weights = 0
    token_weights = 0
    for name, weight in weights.items():
        if weight.ndim < 2 or "pos" in name:  # a norm, a bias or a table of positions
            continue
        if name.startswith(f"{stack}.") or ("patch" in name and "merg" not in name):
            patch_weights += weight.numel()
        else:
            token_weights += weight.numel()

    hidden, layer_values, input_values, widest = _layer_values(layers[0]) if layers else (0, 0, 0, 0)
    patch_edge = getattr(vision, "model_patch_size", None) or getattr(vision, "patch_size", None) or USUAL_PATCH_EDGE
    extra_features = len(getattr(vision, "deepstack_visual_indexes", None) or ())
    return TowerShape(
        parameters=sum(weight.numel() for weight in weights.values()),
        has_features=feature_method(model) is not None,
        feature_values=settings.get_text_config().hidden_size * (1 + extra_features),
        patch_edge=patch_edge if isinstance(patch_edge, int) else patch_edge[0],
        image_token=getattr(settings, "image_token_id", None),
        patch_weights=patch_weights,
        token_weights=token_weights,
        layers=len(layers),
        hidden=hidden,
        layer_values=layer_values,
        input_values=input_values,
        widest=widest,
    )


def _layer_values(layer: nn.Module) -> tuple[int, int, int, int]:
    """Return a layer's width, and its `layer_values`, `input_values` and `widest`."""
    linears = [module for module in layer.modules() if isinstance(module, nn.Linear)]
    if not linears:
        return 0, 0, 0, 0
    hidden = linears[0].in_features
    inner = max(linear.in_features for linear in linears)
    is_gated = any("gate" in name for name, _ in layer.named_modules())

    # Attention keeps its queries, keys, values and result, and the MLP the inputs of its activation and its product.
    values = 4 * hidden + (3 if is_gated else 1) * inner
    if any(name.endswith("qkv") for name, _ in layer.named_modules()):  # the values are a view of all three
        values += 2 * hidden
    for module in layer.modules():
        if isinstance(module, nn.LayerNorm):
            values += hidden
        elif "Norm" in type(module).__name__:  # written out in several operations, each of which keeps its input
            values += 2 * hidden
    if any(name.endswith("input_min") for name, _ in layer.named_buffers()):  # Gemma 4 clips around each product
        values += sum(linear.in_features + linear.out_features for linear in linears)
    inputs = 2 * hidden + inner
    return hidden, values + inputs, inputs, 4 * hidden + (3 if is_gated else 2) * inner
