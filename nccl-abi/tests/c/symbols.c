/* Under a preload, a symbol that we lack would reach the real NCCL. symbols.txt lists those of release 2.32.7. */
#include <dlfcn.h>

#include "check.h"

void symbols(const char* list) {
    /* Each name is there with NCCL's prefix for profilers too, except for an internal one. */
    char profiled[100] = "p", *name = profiled + 1;
    int count = 0;
    FILE* file = fopen(list, "r");
    for (CHECK(file); fscanf(file, "%98s", name) == 1; count++)
        if (!dlsym(RTLD_DEFAULT, name) || !(strstr(name, "Internal") || dlsym(RTLD_DEFAULT, profiled)))
            fail(list, count + 1, name);
    CHECK(count == 97), fclose(file);

    const char* refusing[] = {"ncclDevCommCreate", "pncclCommQueryProperties", "ncclGetPeerDeviceLeInfo", "ncclParamBind"};
    EACH(i, 4) {
        ncclResult_t (*function)(void*, void*, void*) = dlsym(RTLD_DEFAULT, refusing[i]);
        REFUSED(function(NULL, NULL, NULL), ncclInvalidUsage, "unsupported");
    }

    ncclEncryptionConfig_t encryption = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
    OK(ncclSetEncryption(&encryption));
    encryption.mode = NCCL_ENCRYPTION_MODE_PSK, encryption.psk = "thirty-two bytes or more of a shared key";
    REFUSED(ncclSetEncryption(&encryption), ncclInvalidUsage, "encryption is unsupported");
    encryption.magic = 0;
    REFUSED(ncclSetEncryption(&encryption), ncclInvalidArgument, "NCCL_ENCRYPTION_CONFIG_INITIALIZER");
}
