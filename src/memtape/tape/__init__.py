"""Steps stored once and unpadded: their columns, segments and views."""
