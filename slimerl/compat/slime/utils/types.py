from slimerl.data.sample import Sample

__all__ = ["Sample"]
