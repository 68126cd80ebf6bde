"""What version 0.1.0 (commit 465bc8f) wrote and did, which every later version is held to."""
