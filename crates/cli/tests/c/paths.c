/* The C library's less common ways to a path. */
#include <dirent.h>
#include <fcntl.h>
#include <glob.h>

#include "runner.h"

CASE(glob_scandirat_and_freopen_find_the_device)
{
    glob_t found;
    struct dirent **entries;
    char line[32];
    OK(glob("/sys/class/infini*/*/board_id", 0, NULL, &found));
    EQUAL(found.gl_pathc, 1);
    CHECK(!strcmp(found.gl_pathv[0], "/sys/class/infiniband/soft0/board_id"));
    CHECK(freopen(found.gl_pathv[0], "r", stdin) && fgets(line, sizeof line, stdin));
    CHECK(!strcmp(line, "softfabric\n"));
    OK(glob("/sys/class/net/l[o]", 0, NULL, &found));
    EQUAL(scandirat(AT_FDCWD, "/sys/class/infiniband", &entries, NULL, alphasort), 3);
    CHECK(!strcmp(entries[2]->d_name, "soft0"));
}
