"""Makes `import tensorrt` give the double of the release in DOUBLE_TENSORRT."""

import os
import sys

import tensorrt_double

sys.modules[__name__] = tensorrt_double.create(os.environ["DOUBLE_TENSORRT"])
