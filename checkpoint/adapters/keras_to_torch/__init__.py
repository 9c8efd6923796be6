"""The step of `Recipe.from_keras`. It imports neither framework, and only looks at live modules."""
