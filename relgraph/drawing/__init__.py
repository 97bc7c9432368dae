"""Showing a scene graph to people."""

import logging
import warnings

# Matplotlib warns of each letter that no font has; `warn_of_missing_letters` does so once.
warnings.filterwarnings("ignore", "Glyph", module="relgraph")
# It also warns, for each size of text, that this fallback font has no bold face.
logging.getLogger("matplotlib.font_manager").addFilter(
    lambda record: "for WenQuanYi Micro Hei, now using" not in record.getMessage()
)
