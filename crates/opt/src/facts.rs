//! What is known about the values along each axis of a tile.
