"""From operations to jobs: choosing an algorithm by rules on shape, and working out its arguments."""
