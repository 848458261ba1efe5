"""The part that runs on the device: it builds engines, runs models and reads the sensors.

It must work on JetPack 4's Python 3.6 with only NumPy and the runtime. It is copied there under another
package name, so its imports are relative. A runtime is imported only when a request needs it.
"""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # On a board, nothing else of edgeprune has run.
