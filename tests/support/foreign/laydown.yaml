hosts: [web, mail, database, backup]
