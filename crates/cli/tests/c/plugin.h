/* Runs a case's work from the constructor and the destructor of plugin.c, which $PLUGIN names. */
#pragma once

#include <dlfcn.h>
#include <sys/wait.h>

#include "runner.h"

/* The loader's lock is held at the first three. By the last, `exit` has run its handlers and dropped thread-locals. */
enum moment { FIRST_DLOPEN, DLCLOSE, SECOND_DLOPEN, EXIT };

static enum moment moment;
static void (*plugins_work)(void);

void in_plugin(void)
{
    plugins_work();
    if (moment++ != EXIT)
        return;
    int status = 0;
    if (target_pid)
        EQUAL(waitpid(target_pid, &status, 0), target_pid);
    _exit(status != 0);
}

/* Ends the process, which succeeds only once `work` has returned four times. */
static void at_each_moment(void (*work)(void))
{
    plugins_work = work;
    void *plugin = dlopen(getenv("PLUGIN"), RTLD_NOW);
    CHECK(plugin);
    OK(dlclose(plugin));
    CHECK(dlopen(getenv("PLUGIN"), RTLD_NOW));
    EQUAL(moment, EXIT);
    exit(1);
}
