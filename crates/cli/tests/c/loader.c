/* Opens each library that its arguments name, and prints the file in which each has `ibv_get_device_list`, or the error.
 * Built with -DLINKED, it also calls that function as an ordinary import. */
#include <dlfcn.h>
#include <stdio.h>

#include <infiniband/verbs.h>

static void show(void *function)
{
    Dl_info home;
    struct ibv_device **(*list)(int *) = function;
    if (!function || !dladdr(function, &home))
        puts(dlerror());
    else
        printf("%s %s\n", home.dli_fname, list(NULL)[0]->name);
}

int main(int argc, char **argv)
{
#ifdef LINKED
    show(ibv_get_device_list);
#endif
    for (int i = 1; i < argc; i++) {
        void *library = dlopen(argv[i], RTLD_NOW);
        if (library)
            show(dlvsym(library, "ibv_get_device_list", "IBVERBS_1.1"));
        else
            puts(dlerror());
    }
}
