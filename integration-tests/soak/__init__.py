"""`make soak`: mixed traffic under a tight budget and constant faults, checked against an undisturbed run."""
