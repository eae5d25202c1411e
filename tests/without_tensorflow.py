"""Makes it seem that TensorFlow is not installed. TensorBoard then writes its events from Python."""

import sys

sys.modules["tensorflow"] = None
