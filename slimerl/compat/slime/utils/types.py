from slimerl.types.sample import Sample

__all__ = ["Sample"]
