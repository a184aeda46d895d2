"""Find the fastest llama-server flags for a model on your own hardware.

The `tune` command and the files it writes are the public interface. Every module is internal.
"""

__version__ = "0.1.0"
