"""The Textual dashboard."""

import os

# A key can set off several paints, and Textual waits out its period before each. Frames have their own clock.
os.environ.setdefault("TEXTUAL_FPS", "500")
