"""Any other ACP agent."""

from mur_mcp.agent_clis.protocol import Files, Launch, Setup


class OtherAgent:
    """It has only what its capsule grants, and keeps its sessions in the job's home."""

    sign_in = "list its key in capabilities.env.allow, or its login's folder in capabilities.filesystem.read"

    def shared(self) -> Files:
        return {}

    def logins(self) -> Files:
        return {}

    def setup(self, launch: Launch) -> Setup:
        return Setup()
