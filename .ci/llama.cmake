# Included in the build of llama.cpp. The tests need its library alone, which compiles in half the time.
set(LLAMA_BUILD_COMMON OFF)
