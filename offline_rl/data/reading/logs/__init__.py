"""Tables as systems export them: times, outages, missing values and reward formulas."""
