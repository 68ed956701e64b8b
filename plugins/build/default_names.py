"""Names the plugins that a build picks when the user picks none."""

from quickthaw.defaults import KEEP

QUANTS = ("q8_0", KEEP, "dense-q8_0")  # a checkpoint's default is one of these
SIZE_START = "q8_0"  # the plan that --size starts from
SIZE_LABEL = "mixed"  # stands for the quantization of an artifact that --size has made
DENSE_ENCODING = "f16"  # the matrices that a tower keeps from being quantized
ARTIFACT_FORMAT = "uqff"
GPU_BACKEND = "triton"  # compiles for `build --gpu`
LORA_BUILDER = "lora"  # publishes for `build --lora`
DRAFT_BUILDER = "draft"  # publishes for `build --draft`
DRAFT_CHECK = "draft-check"  # refuses a draft that its model could not use
