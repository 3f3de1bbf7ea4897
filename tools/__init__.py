"""Scripts that maintain the book. They are not part of the library."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
