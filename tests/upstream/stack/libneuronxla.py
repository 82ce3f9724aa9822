from standins import declare

__path__ = []
declare(
    __name__,
    {"neuron_cc_cache": "CacheUrl CompileCache CompileCacheFs CompileCacheS3 create_compile_cache"},
)
