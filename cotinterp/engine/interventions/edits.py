from cotinterp.engine.edits import *  # noqa: F403
