"""Takes a jump density on a continuous space apart: into rates, samplers, and the moments of small jumps."""
