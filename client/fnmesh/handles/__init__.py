"""The client's handles on what a mesh holds. Each serves both the blocking and the asyncio client."""
