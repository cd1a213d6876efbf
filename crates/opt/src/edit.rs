//! Tools for changing a function in place.
