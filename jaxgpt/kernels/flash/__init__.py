"""Flash attention for Hopper GPUs, in Pallas Mosaic GPU. Pallas is imported only when a kernel is traced."""

from jaxgpt.kernels.flash.attention import LARGEST_HEAD, flash_passes, padded_head_size
from jaxgpt.kernels.flash.ranges import BLOCK

__all__ = ["BLOCK", "LARGEST_HEAD", "flash_passes", "padded_head_size"]
