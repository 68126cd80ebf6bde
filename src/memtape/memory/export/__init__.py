"""What a memory's `_export` works with, and the export of memories that users write."""
