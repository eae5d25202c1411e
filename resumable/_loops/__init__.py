"""What users wrap their loops in: counting, bars and data sources. A run's engine supervises them."""
