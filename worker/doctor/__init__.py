"""The checks behind `tunery doctor`."""
