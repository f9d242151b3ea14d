#set document(date: none)
#set page(paper: "a4", margin: 28mm)
#set text(font: ("Liberation Serif", "WenQuanYi Micro Hei"), size: 12pt, lang: "de", cjk-latin-spacing: none)
#set par(justify: true)
#show heading: set block(above: 1.8em, below: 1em)
#show heading.where(level: 1): set text(size: 22pt)

= Bekanntmachung der Hafenbücherei

#set text(lang: "de")
== Geänderte Öffnungszeiten
Wegen einer Überprüfung der Heizungsanlage bleibt der große Lesesaal vom 3. bis zum 14. März geschlossen. Ausgeliehene Bücher können weiterhin am Seiteneingang zurückgegeben werden. Säumnisgebühren werden für diesen Zeitraum selbstverständlich nicht erhoben.

#set text(lang: "ru")
== Изменение часов работы
В связи с проверкой отопления большой читальный зал будет закрыт с 3 по 14 марта. Книги по-прежнему можно вернуть у бокового входа. Плата за просрочку в этот период не взимается, а приём заказов идёт как обычно.

#set text(lang: "zh")
== 开放时间调整
因检修供暖设备，大阅览室将于3月3日至14日暂停开放。读者仍可在侧门归还所借图书，在此期间不收取逾期费用。给您带来不便，敬请谅解。

#set text(lang: "he")
== שינוי בשעות הפתיחה
בשל בדיקת מערכת החימום, אולם הקריאה הגדול יהיה סגור במשך 12 ימים בחודש מרץ. אפשר להחזיר ספרים בכניסה הצדדית (ליד החניה). בתקופה זו לא ייגבו דמי איחור.
