"""Why a dump is faulty."""
