"""Models at work: sampling, reading, comparing, teachers and grading"""
