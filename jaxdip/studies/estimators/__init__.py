"""The Monte Carlo sums behind `cross_section_function`."""
