//! The provider against a PVE that the caller supplies. `scripts/acceptance` runs these: see docs/compatibility.md.
//!
//! Each part needs a variable of its own, so none does more than it was asked to.

mod advice;
mod outside;
mod reading;
mod scaling;
mod shapes;
