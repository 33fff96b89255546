"""An analog model in the forms that other tools and chips take."""
