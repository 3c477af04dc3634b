//! Random answers under the masks.
