[ -d "$sf_state/run" ] || sf_fail workspace_lost "the workspace no longer exists"
