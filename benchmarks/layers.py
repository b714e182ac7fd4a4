"""What each trick of `odistill.engine.fast.layers` gains alone, on SmolLM2. About 12 minutes on 2 idle cores."""
